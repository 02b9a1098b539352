from rlhf_api.renames import names_of

# `rlhf_trainer.telemetry` was released as a module. Its names are served from recorder.py.
__getattr__ = names_of("rlhf_trainer.telemetry.recorder")
