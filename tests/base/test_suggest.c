#include "base/suggest.h"
#include "support/fixture.h"

static bool suggests(const char *typed, const char *meant)
{
    static const char *const names[] = {"run2", "run1", "keep", "keep-every", "ls", "x"};
    struct sf_suggestion suggestion = {.typed = typed};
    for (size_t i = 0; i < SF_COUNT(names); i++)
        sf_suggestion_offer(&suggestion, names[i]);
    return strcmp(suggestion.nearest, meant) == 0;
}

TEST(the_nearest_name_is_suggested_only_if_it_is_near)
{
    REQUIRE(suggests("kep", "keep") && suggests("KEEP", "keep") && suggests("sl", "ls"));
    REQUIRE(suggests("keep_evry", "keep-every") && suggests("run3", "run1"));
    REQUIRE(suggests("y", "") && suggests("", "") && suggests("keep-nothing", ""));
}

TEST(a_name_of_any_length_is_safe)
{
    char typed[SF_MAX_SUGGESTED_BYTES + 3] = "", name[sizeof typed] = "";
    for (size_t length = SF_MAX_SUGGESTED_BYTES - 1; length < sizeof typed; length++) {
        memset(typed, 'a', length);
        memset(name, 'a', length);
        name[0] = 'b';
        struct sf_suggestion suggestion = {.typed = typed};
        sf_suggestion_offer(&suggestion, name);
        bool whole = strstr(sf_suggestion_hint(&suggestion, "--").text, "a?)");
        REQUIRE(whole == (length <= SF_MAX_SUGGESTED_BYTES));
    }
}

MAIN(ENTRY(the_nearest_name_is_suggested_only_if_it_is_near), ENTRY(a_name_of_any_length_is_safe))
