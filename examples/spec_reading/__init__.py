"""The parts of spec_reader.py, which follow the sections of SPEC.md. Numbers in quotes and comments are its rules."""
