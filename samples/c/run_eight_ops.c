/* Runs the exported sample model in both kinds of context, and prints its summary.
 *
 *     nnpkg export samples/eight_ops -o out
 *     cc samples/c/run_eight_ops.c -I out out/libeight_ops.a -pthread -o run_eight_ops
 *
 * It compiles as C11 and as C++11.
 */
#include <stdalign.h>
#include <stdio.h>
#include <string.h>

#include "eight_ops.h"

enum { PIXELS = EIGHT_OPS_INPUT0_BYTES / sizeof(float), SUMMARY = EIGHT_OPS_OUTPUT1_BYTES / sizeof(float) };

static float image[PIXELS], features[EIGHT_OPS_OUTPUT0_BYTES / sizeof(float)];
alignas(EIGHT_OPS_MEMORY_ALIGNMENT) static unsigned char memory[EIGHT_OPS_MEMORY_BYTES];

static int infer(void *model, float *summary) {
    const void *inputs[EIGHT_OPS_INPUT_COUNT] = {image};
    void *outputs[EIGHT_OPS_OUTPUT_COUNT] = {features, summary};
    int status = eight_ops_run(model, inputs, outputs);
    eight_ops_destroy(model);
    return status;
}

int main(void) {
    static float threaded[SUMMARY], heapless[SUMMARY];

    if (!eight_ops_supported()) {
        fputs("this processor cannot run the model: export it for another --target\n", stderr);
        return 1;
    }
    for (int i = 0; i < PIXELS; i++) image[i] = (float)(i % 17) / 8 - 1;

    if (infer(eight_ops_create(2), threaded) || infer(eight_ops_create_in(memory, sizeof memory), heapless)) {
        fputs("the model did not run\n", stderr);
        return 1;
    }
    puts(eight_ops_outputs[1].name);
    for (int i = 0; i < SUMMARY; i++) printf("%.9g\n", threaded[i]);
    return memcmp(threaded, heapless, sizeof threaded) != 0;
}
