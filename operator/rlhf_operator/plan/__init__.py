from rlhf_api.renames import names_of

# `rlhf_operator.plan` was released as a module, which is now this one.
__getattr__ = names_of("rlhf_operator.plan.planner")
