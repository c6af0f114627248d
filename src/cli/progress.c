/* The progress bar. */
#include "base/system.h"
#include "cli/cli.h"

#define REDRAW_SECONDS 0.1
#define ERASE_LINE "\r\033[K"
enum { WIDTH = 24 };

static void advance(void *context, uint64_t bytes)
{
    struct progress_bar *bar = context;
    double now = sf_now_seconds();
    bar->done = sf_min(bar->done + bytes, bar->total);
    if (now - bar->drawn_at < REDRAW_SECONDS)
        return;
    bar->drawn_at = now;
    double share = (double)bar->done / (double)sf_max(bar->total, 1);
    fprintf(stderr, ERASE_LINE "%s [%-*.*s] %3.0f%% of %s, %s/s", bar->verb, WIDTH,
            (int)(share * WIDTH), "########################", 100 * share,
            sf_format_bytes(bar->total).text,
            sf_format_bytes((uint64_t)((double)bar->done / (now - bar->started_at))).text);
}

struct sf_progress progress_start(struct progress_bar *bar, const char *verb, uint64_t total)
{
    *bar = (struct progress_bar){.verb = verb,
                                 .total = total,
                                 .started_at = sf_now_seconds(),
                                 .shown = isatty(STDERR_FILENO)};
    return (struct sf_progress){
        .advance = bar->shown ? advance : NULL, .context = bar, .stopped = &deferred_signal};
}

static sf_status advance_audit(void *bar, uint64_t bytes)
{
    advance(bar, bytes);
    return SF_OK;
}

struct sf_audit progress_of_audit(struct progress_bar *bar)
{
    return (struct sf_audit){.advance = bar->shown ? advance_audit : NULL, .context = bar};
}

void progress_clear(struct progress_bar *bar)
{
    if (bar->drawn_at > 0)
        fputs(ERASE_LINE, stderr);
    bar->drawn_at = 0;
}
