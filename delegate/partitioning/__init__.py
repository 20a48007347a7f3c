"""Claiming nodes, and the life of each claimed partition: its back ends, programs and cache key."""
