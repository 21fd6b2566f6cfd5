"""tokenline beside other servers on one machine. `docs/performance.md` gives the method."""
