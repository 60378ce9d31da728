/* Continues a text, in a grammar if one is given: text MODEL TEXT [GBNF] */
#include <stdio.h>

#include "waste.h"

static int print_piece(const waste_token_info *info, const char *piece, void *logprob) {
    *(double *)logprob += info->logprob;
    return fputs(piece, stdout) == EOF || fflush(stdout) == EOF;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: text MODEL TEXT [GBNF]\n", stderr);
        return 2;
    }
    waste_gen_params params;
    waste_gen_params_init(&params);
    params.max_tokens = 32;
    params.grammar = argc > 3 ? argv[3] : NULL;

    waste_ctx *ctx;
    int32_t prompt[4096];
    size_t n;
    double logprob = 0;
    int failed = waste_open(argv[1], NULL, &ctx) ||
                 waste_tokenize(ctx, argv[2], 0, prompt, 4096, &n) ||
                 waste_generate(ctx, prompt, n, &params, print_piece, &logprob);
    if (failed)
        fprintf(stderr, "%s\n", waste_last_error());
    else
        printf("\nlog probability %.2f\n", logprob);
    waste_close(ctx);
    return failed;
}
