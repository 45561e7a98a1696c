"""Update rules, optimizer settings, initializers and rounding, as pure functions of a `MathOps`."""
