from cuda_cases.collectives import *  # noqa: F403
from cuda_cases.faults import *  # noqa: F403
from cuda_cases.streams import *  # noqa: F403
