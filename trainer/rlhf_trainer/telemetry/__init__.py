from rlhf_api.renames import names_of

# `rlhf_trainer.telemetry` was released as a module, which is now this one.
__getattr__ = names_of("rlhf_trainer.telemetry.recorder")
