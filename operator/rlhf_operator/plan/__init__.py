from rlhf_api.renames import names_of

# `rlhf_operator.plan` was released as a module. Its names are looked up in planner.py.
__getattr__ = names_of("rlhf_operator.plan.planner")
