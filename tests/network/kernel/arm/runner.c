/* Runs jobs for emulated.py. A request is five numbers, the places of the pointers, and an image of
 * memory in which each pointer is an offset. The answer is the image after the job.
 */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

int main(void) {
    struct { int64_t bytes, pointers, job, task, arguments; } request;
    while (fread(&request, sizeof request, 1, stdin) == 1) {
        size_t count = request.pointers, bytes = request.bytes;
        int64_t *places = malloc(count * sizeof *places);
        char *image = malloc(bytes);
        if (fread(places, sizeof *places, count, stdin) != count) return 1;
        if (fread(image, 1, bytes, stdin) != bytes) return 1;
        for (size_t i = 0; i < count; i++) *(intptr_t *)(image + places[i]) += (intptr_t)image;
        if (dubito_run((Job *)(image + request.job), request.task, image + request.arguments))
            return 1;
        fwrite(image, 1, bytes, stdout);
        fflush(stdout);
        free(places);
        free(image);
    }
    return 0;
}
