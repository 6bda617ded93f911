# Read after CmdStan's own makefile. It links a program's object file into a library.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))

%.so: %.o
	$(LINK.cpp) -shared -o $@ $(HERE)bridge.cpp $< $(LDLIBS) $(TBB_TARGETS)
