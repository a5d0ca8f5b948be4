"""The environment contract, spaces, schedules and the transition graph."""
