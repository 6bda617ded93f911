"""The front end for Stan programs, which are called through BridgeStan's C interface."""
