"""Launches built programs with the standard library alone. Exported files embed these modules' text."""
