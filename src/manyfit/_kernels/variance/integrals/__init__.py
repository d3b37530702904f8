"""Three ways to integrate the effects out of a likelihood of trials or counts."""
