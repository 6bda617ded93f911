"""Where chains advance: on this process's threads, or on a cluster's workers."""
