"""The parts of a `pm.Model` that gpppl builds."""
