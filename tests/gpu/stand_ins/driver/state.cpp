#include "state.h"

#include <cstdlib>

namespace stand_in {

State &state() {
    static State *const only = [] {
        auto *made = new State;
        made->random.seed(std::strtoull(setting("STAND_IN_SEED", "0").c_str(), nullptr, 10));
        return made;
    }();
    return *only;
}

std::string setting(const char *name, const std::string &otherwise) {
    const char *value = std::getenv(name);
    return value && *value ? value : otherwise;
}

double patience() { return std::atof(setting("STAND_IN_PATIENCE", "20").c_str()); }

double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

void violate(const std::string &where, const std::string &reason) {
    // A caller that polls would otherwise repeat its mistake until memory is full.
    constexpr size_t MOST = 1000;
    if (state().violations.size() < MOST) state().violations.push_back(where + ": " + reason);
}

size_t draw(size_t limit) { return state().random() % limit; }

int draw_delay() { return draw(4); }

int take_injection(const std::string &function) {
    auto &injections = state().injections;
    // Each one counts every call, so that several can be scripted by their distance from now.
    auto due = injections.end();
    for (auto it = injections.begin(); it != injections.end(); ++it)
        if (it->function == function && it->skip-- <= 0 && due == injections.end()) due = it;
    if (due == injections.end()) return 0;
    const int code = due->code;
    injections.erase(due);
    return code;
}

uintptr_t new_handle() {
    static uintptr_t last = 0x10000;
    return last += 16;
}

void check_no_group(const char *function, int device) {
    if (state().unfinished_groups[device] > 0)
        violate(function, text("it may wait for an unfinished NCCL group on device ", device));
}

}  // namespace stand_in
