/* Says whether a container fits this machine, without loading it: plan MODEL */
#include <inttypes.h>
#include <stdio.h>

#include "waste.h"

int main(int argc, char **argv) {
    waste_memplan plan;
    if (argc != 2 || waste_plan_memory(argv[1], 4096, &plan) != WASTE_OK) {
        fprintf(stderr, "%s\n", argc != 2 ? "usage: plan MODEL" : waste_last_error());
        return 1;
    }
    printf("%s\n", waste_build_info());
    printf("needs %" PRIu64 " MiB, and runs well in %" PRIu64 " MiB; this machine has %" PRIu64 " MiB\n",
           plan.floor_bytes >> 20, plan.recommended_bytes >> 20, waste_usable_ram() >> 20);
    return 0;
}
