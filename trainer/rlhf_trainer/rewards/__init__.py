from rlhf_api.renames import names_of

# `rlhf_trainer.rewards` was released as a module, which is now this one.
__getattr__ = names_of("rlhf_trainer.rewards.weighted")
