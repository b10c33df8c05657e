"""Giving an image several labels: learning, answering, explaining, and the pages that show it."""
