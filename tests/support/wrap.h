/* Defines what the linker calls in place of `name`; tests/CMakeLists.txt lists the names. */
#pragma once

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(result, name, ...)                                                                    \
    result __real_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__)
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */
