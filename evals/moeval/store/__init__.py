"""The references folder and the results folder."""
