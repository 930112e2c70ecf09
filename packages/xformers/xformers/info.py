"""`python -m xformers.info`."""

from estoc.xformers.info import get_features_status as get_features_status
from estoc.xformers.info import print_info

if __name__ == "__main__":
    print_info()
