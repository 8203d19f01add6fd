"""Ranks, collectives and their log; sharded layers; Aria sharded."""
