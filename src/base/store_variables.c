/* Packs, lends and copies the variables that lead to a store. */
#include "base/environment.h"
#include "base/util.h"

#include <pthread.h>
#include <stdatomic.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* It ends in two zero bytes that nothing overwrites, whatever a job has packed. */
static char borrowed[SF_STORE_VARIABLES_BYTES + 2];
static atomic_bool borrowing;

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_of(const char *setting, const char *name)
{
    return starts_with(setting, name) && (setting[strlen(name)] == '=' || !setting[strlen(name)]);
}

/* Takes NAME or NAME=VALUE. The last three are where botocore and its files are found. */
static bool leads_to_store(const char *setting)
{
    static const char *const names[] = {"STILLFRAME_KEY",
                                        "STILLFRAME_KEY_FILE",
                                        "STILLFRAME_CREDENTIAL_PROCESS",
                                        "STILLFRAME_PYTHON",
                                        "SSL_CERT_FILE",
                                        "REQUESTS_CA_BUNDLE",
                                        "http_proxy",
                                        "HTTP_PROXY",
                                        "https_proxy",
                                        "HTTPS_PROXY",
                                        "no_proxy",
                                        "NO_PROXY",
                                        "HOME",
                                        "PATH",
                                        "PYTHONPATH"};
    bool leads = starts_with(setting, "AWS_");
    for (size_t i = 0; i < SF_COUNT(names); i++)
        leads |= is_of(setting, names[i]);
    return leads;
}

sf_status sf_store_variables_pack(char packed[SF_STORE_VARIABLES_BYTES])
{
    size_t used = 0;
    for (char **setting = environ; setting && *setting; setting++) {
        size_t size = leads_to_store(*setting) ? strlen(*setting) + 1 : 0;
        if (size >= SF_STORE_VARIABLES_BYTES - used)
            return sf_fail(SF_INVALID,
                           "PATH, PYTHONPATH and the AWS_ variables are over %d bytes long "
                           "together. Shorten them",
                           SF_STORE_VARIABLES_BYTES);
        memcpy(packed + used, *setting, size);
        used += size;
    }
    packed[used] = '\0';
    return SF_OK;
}

void sf_store_variables_borrow(const char packed[SF_STORE_VARIABLES_BYTES])
{
    pthread_mutex_lock(&lock);
    explicit_bzero(borrowed, sizeof borrowed);
    if (packed)
        memcpy(borrowed, packed, SF_STORE_VARIABLES_BYTES);
    borrowing = packed != NULL;
    pthread_mutex_unlock(&lock);
}

struct sf_value sf_variable(const char *name)
{
    if (!borrowing || !leads_to_store(name))
        return sf_trimmed(getenv(name));
    pthread_mutex_lock(&lock);
    const char *setting = borrowed;
    while (*setting && !is_of(setting, name))
        setting += strlen(setting) + 1;
    setting += strcspn(setting, "=");
    struct sf_value value = sf_trimmed(setting + (*setting == '='));
    pthread_mutex_unlock(&lock);
    return value;
}

struct copy {
    char **all;
    size_t count, capacity;
    bool failed;
};

static void add(struct copy *copy, const char *setting)
{
    const char *value = strchr(setting, '=');
    /* With this variable, another interpreter would take itself for one of the job's. */
    if (!value || is_of(setting, "STILLFRAME_STANDBY") || copy->failed)
        return;
    int name_length = (int)(++value - setting);
    bool trims = leads_to_store(setting);
    size_t length = trims ? sf_trim(&value) : strlen(value);
    if (trims && length == 0)
        return;
    char *text;
    copy->failed = sf_grow(&copy->all, copy->count + 1, &copy->capacity, sizeof text) != SF_OK ||
                   asprintf(&text, "%.*s%.*s", name_length, setting, (int)length, value) < 0;
    if (!copy->failed)
        copy->all[copy->count++] = text;
    copy->all[copy->count] = NULL;
}

sf_status sf_environment_copy(char ***environment)
{
    struct copy copy = {.all = sf_allocate(1, sizeof *copy.all), .capacity = 1};
    SF_CHECK_MEMORY(copy.all);
    bool borrows = borrowing;
    for (char **setting = environ; setting && *setting; setting++)
        if (!borrows || !leads_to_store(*setting))
            add(&copy, *setting);
    if (borrows) {
        pthread_mutex_lock(&lock);
        for (const char *setting = borrowed; *setting; setting += strlen(setting) + 1)
            if (leads_to_store(setting))
                add(&copy, setting);
        pthread_mutex_unlock(&lock);
    }
    *environment = copy.all;
    return copy.failed ? sf_fail_memory() : SF_OK;
}

void sf_environment_free(char **environment)
{
    for (char **setting = environment; setting && *setting; setting++) {
        explicit_bzero(*setting, strlen(*setting));
        free(*setting);
    }
    free(environment);
}

const char *sf_variable_in(char *const *environment, const char *name)
{
    while (*environment && !is_of(*environment, name))
        environment++;
    return *environment ? *environment + strlen(name) + 1 : "";
}

const char *sf_either_in(char *const *environment, const char *first, const char *second)
{
    const char *value = sf_variable_in(environment, first);
    return *value ? value : sf_variable_in(environment, second);
}
