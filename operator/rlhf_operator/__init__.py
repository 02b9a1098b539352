from rlhf_api.renames import keep_old_paths
from rlhf_operator._moved import MOVED_MODULES

keep_old_paths(__name__, MOVED_MODULES)
