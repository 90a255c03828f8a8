"""Numbers in English words, as the package num2words spells them."""

SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
UNITS = {10**6: "million", 1000: "thousand", 100: "hundred"}


def in_words(number: int) -> str:
    """For 0 up to a billion."""
    if number < len(SMALL):
        return SMALL[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return TENS[tens - 2] + (f"-{SMALL[ones]}" if ones else "")
    unit = next(unit for unit in UNITS if unit <= number)
    count, rest = divmod(number, unit)
    start = f"{in_words(count)} {UNITS[unit]}"
    return f"{start}{' and' if rest < 100 else ','} {in_words(rest)}" if rest else start
