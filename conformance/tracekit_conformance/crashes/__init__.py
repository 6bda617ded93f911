"""Trying every crash: record what a sink does to its store, and check each state it can leave."""
