"""Records references: chooses probes, measures the noise floor, reviews and writes rows."""
