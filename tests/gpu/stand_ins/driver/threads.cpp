#include "threads.h"

#include <ucontext.h>

#include <memory>

#include "state.h"

namespace stand_in {
namespace {

constexpr size_t STACK = 16 << 10, MOST_THREADS = 1024;

ucontext_t scheduler, contexts[MOST_THREADS];
unsigned current_thread, returned;
const std::function<void()> *block_body;

void run_thread() {
    (*block_body)();
    ++returned;
}

}  // namespace

void wait_at_barrier() { swapcontext(&contexts[current_thread], &scheduler); }

void run_block(unsigned threads, const std::function<void(unsigned)> &enter,
               const std::function<void()> &body) {
    static char *const stacks = new char[MOST_THREADS * STACK];
    for (unsigned thread = 0; thread < threads; ++thread) {
        getcontext(&contexts[thread]);
        contexts[thread].uc_stack = {stacks + thread * STACK, 0, STACK};
        contexts[thread].uc_link = &scheduler;
        makecontext(&contexts[thread], run_thread, 0);
    }
    block_body = &body;
    for (returned = 0; returned == 0;) {
        const unsigned first = draw(threads), stride = draw(2) ? 1 : threads - 1;
        for (unsigned turn = 0; turn < threads; ++turn) {
            enter(current_thread = (first + turn * stride) % threads);
            swapcontext(&scheduler, &contexts[current_thread]);
        }
    }
    require(returned == threads, CUDA_ERROR_LAUNCH_FAILED, "only some threads reach a barrier");
}

}  // namespace stand_in
