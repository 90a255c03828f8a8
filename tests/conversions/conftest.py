from tests.stand_in_hub import hub  # noqa: F401
