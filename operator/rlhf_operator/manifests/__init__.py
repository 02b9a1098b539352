from rlhf_api.renames import names_of

# `rlhf_operator.manifests` was released as a module. Its names are looked up in objects.py.
__getattr__ = names_of("rlhf_operator.manifests.objects")
