"""Views: traces that store nothing, and read other traces on demand.

Every view is a function that takes the groups of its parents, rearranges their arrays, and returns
a `ViewSource`. That has a manifest of its own, so nothing downstream can tell it from a store.
"""
