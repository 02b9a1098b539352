from rlhf_api.renames import names_of

# `rlhf_operator.observe` was released as a module. Its names are looked up in observed.py.
__getattr__ = names_of("rlhf_operator.observe.observed")
