from mx_rec.compat.rank_info import *  # noqa: F403
