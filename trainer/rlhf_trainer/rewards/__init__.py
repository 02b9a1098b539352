from rlhf_api.renames import names_of

# `rlhf_trainer.rewards` was released as a module. Its names are served from weighted.py.
__getattr__ = names_of("rlhf_trainer.rewards.weighted")
