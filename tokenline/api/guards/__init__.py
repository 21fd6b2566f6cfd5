"""What every request passes before a route sees it. `gate.py` runs the checks in order."""
