from mx_rec.common.log import configure_logging, logger
from mx_rec.distributed.launcher import get_rank_id, get_rank_size

LoggingProxy = logger

configure_logging(get_rank_id(), get_rank_size())  # scripts log before they call init
