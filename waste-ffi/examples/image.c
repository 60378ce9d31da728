/* Has Kimi K3 describe an image: image MODEL FILE */
#include <stdio.h>

#include "waste.h"

static const char REQUEST[] =
    "{\"thinking\": false, \"messages\": [{\"role\": \"user\", \"content\": ["
    "{\"type\": \"image\"}, {\"type\": \"text\", \"text\": \"Describe this image.\"}]}]}";

static int print_piece(const waste_token_info *info, const char *piece, void *user) {
    (void)info, (void)user;
    return fputs(piece, stdout) == EOF || fflush(stdout) == EOF;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: image MODEL FILE\n", stderr);
        return 2;
    }
    waste_cfg cfg;
    waste_cfg_init(&cfg);
    cfg.vision = 1;

    waste_ctx *ctx;
    int32_t prompt[4096];
    size_t n, positions;
    int failed = waste_open(argv[1], &cfg, &ctx) || waste_image_add(ctx, argv[2], &positions) ||
                 waste_chat_render(ctx, REQUEST, prompt, 4096, &n) ||
                 waste_generate(ctx, prompt, n, NULL, print_piece, NULL);
    if (failed)
        fprintf(stderr, "%s\n", waste_last_error());
    else
        printf("\nthe image took %zu of %zu positions\n", positions, n);
    waste_close(ctx);
    return failed;
}
