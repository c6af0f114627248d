/* What a path that holds no run may have been meant to be. Both add to this thread's failure. */
#pragma once

/*
 * For a path that does not open: suggests the run that it is a file of, or a folder with a near
 * name.
 */
void sf_suggest_directory(const char *location);

/* For a directory with no snapshot: suggests a run inside it, or one beside it with a near name. */
void sf_suggest_run(const char *directory);
