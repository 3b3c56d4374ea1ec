"""Fusion methods: the interface that they implement, the built-in ones, and finding one by name."""
