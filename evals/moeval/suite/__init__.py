"""The pytest plugin and the suite base class."""
