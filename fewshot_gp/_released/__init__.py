"""Keeps programs that were written against release 0.1.0 working. New code has no need of anything here."""
