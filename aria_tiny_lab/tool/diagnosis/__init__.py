"""Judge a trace module by module. book/verdicts.md describes the method."""
