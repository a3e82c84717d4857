# What the launchers share. It is sourced, with `here` set to this folder.

fail() {
    echo "error: $*" >&2
    exit 2
}

# The comment on top of the calling script is its manual.
usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
    exit 2
}

# A preset is a name under presets/, or a file like those. It sets `backend`, `ranks`, and perhaps `sbatch_options`
# and, in `tuned`, the settings of a recipe that suit its chips: RECIPE:KEY=VALUE.
load_preset() {
    preset=$here/presets/$1.sh
    [[ -f $preset ]] || preset=$1
    [[ -f $preset ]] || fail "there is no preset $1. Choose from: $(basename -s .sh "$here"/presets/*.sh | xargs)."
    # Vendors' set-up scripts read variables that are not set, and run commands that may fail.
    set +eu
    source "$preset"
    set -eu
    ranks=${RANKS_PER_NODE:-${ranks:-}}
    [[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "RANKS_PER_NODE must be a whole number, 1 or more, not '$ranks'."
}

# setting KEY ARGUMENT...: the value of the last KEY=VALUE, which is the one that vktrain takes.
setting() {
    local key=$1 argument value=
    shift
    for argument; do
        if [[ ${argument#+} == "$key="* ]]; then value=${argument#*=}; fi
    done
    printf '%s' "$value"
}

# tuned_settings ARGUMENT...: the preset's settings for the recipe, unless an argument changes what they were sized for.
tuned_settings() {
    local argument entry
    [[ -z ${RANKS_PER_NODE:-} ]] || return 0
    for argument; do
        case ${argument#+} in
        micro_batch_size=* | seq_len=* | engine[=.]* | model[=.]* | shadow*=twin) return 0 ;;
        esac
    done
    for entry in ${tuned[@]+"${tuned[@]}"}; do
        if [[ ${entry%%:*} == "${1:-}" ]]; then printf '%s\n' "${entry#*:}"; fi
    done
}

# Becomes torchrun, so that a signal to the launcher reaches it. `rendezvous` says how the nodes meet.
train() {
    local added
    for added in $(tuned_settings "$@"); do set -- "$@" "$added"; done
    [[ -n $(setting backend "$@") ]] || set -- "$@" "backend=${backend:-auto}"
    # torchrun would leave each rank one thread, and the shadow replays on the host.
    local cores
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}
    # After a signal torchrun kills its ranks in 30 seconds, too few for a large model's step and checkpoint.
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
    exec "${PYTHON:-python3}" -m torch.distributed.run "${rendezvous[@]}" \
        --nproc-per-node="$ranks" --max-restarts="${RESTARTS:-0}" -m vktrain train "$@"
}
