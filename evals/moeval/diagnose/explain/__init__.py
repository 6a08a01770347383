"""Why a configuration fails: the settings that it takes, and the first module that goes wrong."""
