"""Files that users give and that leanvlm keeps. Nothing here knows a model."""
