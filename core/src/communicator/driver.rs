//! The loops that drive the engine: one for a caller that waits, and one for the progress thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bluefog_cuda::Cuda;
use bluefog_engine::{Engine, Handle, RankContext};
use bluefog_links::{Links, SharedDoorbells};
use parking_lot::{Mutex, MutexGuard};

use super::backoff::{
    BACKGROUND_PATIENCE, Burst, Contention, MIN_POLL_INTERVAL, TICK, WINDING_DOWN, backoff,
};

/// How long a call that was cut short waits for its work to leave the GPU.
const LEFTOVER_WORK: Duration = Duration::from_secs(3);

pub(crate) struct Driver {
    engine: Mutex<Engine>,
    doorbells: SharedDoorbells,
    pub context: Arc<RankContext>,
    pub cuda: Arc<Cuda>,
    /// How many threads have an [`EngineGuard`]. The progress thread stands back while any has.
    callers: AtomicUsize,
    /// How often a thread has left the engine with work for the progress thread.
    visits: AtomicUsize,
    pub stopping: AtomicBool,
    contention: Contention,
}

impl Driver {
    pub fn new(context: Arc<RankContext>, Links { link, doorbells }: Links) -> Self {
        let ringing = doorbells.clone();
        let cuda = Arc::new(Cuda::new(context.clone(), move || ringing.ring_both()));
        let engine = Mutex::new(Engine::new(context.clone(), link, Some(cuda.clone())));
        let (callers, visits, stopping, contention) = Default::default();
        Self { engine, cuda, doorbells, context, callers, visits, stopping, contention }
    }

    /// Acts on the engine, and leaves the consequences to whoever drives it.
    pub fn update<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let result = action(&mut self.engine.lock());
        self.hand_over();
        result
    }

    fn hand_over(&self) {
        self.visits.fetch_add(1, Ordering::Relaxed);
        self.doorbells.ring_both();
    }

    /// For what has no consequences.
    pub fn inspect<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        action(&mut self.engine.lock())
    }

    pub(super) fn lock_for_caller(&self) -> EngineGuard<'_> {
        self.callers.fetch_add(1, Ordering::SeqCst);
        let engine = self.engine.lock();
        // The caller answers requests meanwhile, so they need not wake the progress thread.
        let serves_requests = engine.is_serving();
        if serves_requests {
            self.doorbells.service.disarm();
        }
        EngineGuard { driver: self, engine, serves_requests }
    }

    /// Drives the engine until `is_done`, but for no longer than `limit`.
    pub fn drive_at_most(&self, limit: Duration, is_done: impl Fn(&Engine) -> bool) {
        let deadline = Instant::now() + limit;
        let tick = |engine: &mut MutexGuard<'_, Engine>| {
            MutexGuard::bump(engine);
            if Instant::now() < deadline { Ok(()) } else { Err(()) }
        };
        let _ = self.lock_for_caller().drive(None, is_done, tick);
    }

    /// Keeps a GPU from writing a tensor that the program believes to be its own again.
    pub fn wait_for_gpu(&self, handle: &Handle) {
        if let Some(gpu) = handle.device().filter(|gpu| gpu.is_working()) {
            self.drive_at_most(LEFTOVER_WORK, |_| !gpu.is_working());
        }
    }

    /// The progress thread.
    pub fn serve(&self) {
        let doorbells = &self.doorbells;
        let (mut last_news, mut burst) = (Instant::now(), Burst::default());
        loop {
            let service = doorbells.service.arm();
            let now = Instant::now();
            let mut is_in_burst = || burst.goes_on(now, self.visits.load(Ordering::Relaxed));
            if self.callers.load(Ordering::SeqCst) > 0 {
                if is_in_burst() {
                    thread::sleep(Burst::INTERVAL)
                } else {
                    service.sleep(TICK)
                }
                continue;
            }
            let idle = now - last_news;
            let mut engine = self.engine.lock();
            if self.stopping.load(Ordering::SeqCst) {
                return;
            }
            let poll_interval = engine.poll_interval(now);
            let would_sleep = idle > BACKGROUND_PATIENCE || poll_interval > MIN_POLL_INTERVAL;
            let traffic = (needs_driving(&engine) && would_sleep).then(|| doorbells.traffic.arm());
            let moved = engine.progress();
            let (busy, limit) =
                (needs_driving(&engine), backoff(idle, engine.rings_doorbell()).max(poll_interval));
            if !moved && (traffic.is_some() || !busy && engine.is_serving()) {
                engine.before_sleep(!busy);
            }
            MutexGuard::unlock_fair(engine);
            if !moved {
                self.context.pool.trim(now);
            }
            match traffic {
                _ if moved => last_news = Instant::now(),
                _ if is_in_burst() => thread::sleep(Burst::INTERVAL),
                _ if !busy => {
                    // Only peers that have erred wait on an idle rank, and they can wait a tick.
                    service.sleep(TICK);
                    last_news = Instant::now();
                }
                Some(traffic) => traffic.sleep(limit),
                None => std::hint::spin_loop(),
            }
        }
    }
}

/// Requests that ring no doorbell have to be polled for.
fn needs_driving(engine: &Engine) -> bool {
    engine.is_busy() || !engine.rings_doorbell() && engine.is_serving()
}

/// A caller's time at the engine.
pub(super) struct EngineGuard<'a> {
    driver: &'a Driver,
    engine: MutexGuard<'a, Engine>,
    serves_requests: bool,
}

impl EngineGuard<'_> {
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Drives the engine until `is_done`, or until `check`, which is called once a tick, fails.
    /// It must let others at the engine. The time goes down to whatever holds up `awaited`.
    pub fn drive<E>(
        &mut self,
        awaited: Option<&Handle>,
        is_done: impl Fn(&Engine) -> bool,
        mut check: impl FnMut(&mut MutexGuard<'_, Engine>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut last_news, mut last_check) = (None, None);
        while !is_done(&self.engine) {
            let moved = self.engine.progress();
            if is_done(&self.engine) {
                break;
            }
            let now = Instant::now();
            if let Some(handle) = awaited {
                self.engine.note_hold_up(handle, now);
            }
            if now - *last_check.get_or_insert(now) >= TICK {
                check(&mut self.engine)?;
                last_check = Some(now);
                continue;
            }
            if moved {
                last_news = None;
                MutexGuard::bump(&mut self.engine);
                continue;
            }
            let idle = now - *last_news.get_or_insert(now);
            let (poll_interval, pause) =
                (self.engine.poll_interval(now), || self.driver.contention.pause(now, idle));
            if poll_interval <= MIN_POLL_INTERVAL && MutexGuard::unlocked(&mut self.engine, pause) {
                continue;
            }
            let traffic = self.driver.doorbells.traffic.arm();
            if self.engine.progress() {
                last_news = None;
            } else {
                let limit = backoff(idle, self.engine.rings_doorbell()).max(poll_interval);
                self.engine.before_sleep(false);
                MutexGuard::unlocked(&mut self.engine, || traffic.sleep(limit));
            }
        }
        Ok(())
    }

    /// Finishes the requests that are nearly done, since a hand-over would take longer than they
    /// do. Returns false if work is left.
    fn wind_down(&mut self) -> bool {
        let start = Instant::now();
        while self.engine.progress() || self.engine.is_answering() {
            if start.elapsed() > WINDING_DOWN {
                return false;
            }
        }
        true
    }
}

impl Drop for EngineGuard<'_> {
    fn drop(&mut self) {
        let is_serving = self.serves_requests || self.engine.is_serving();
        let mut is_quiet = !is_serving || self.wind_down();
        if self.driver.callers.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.engine.meter().release();
        }
        if is_serving {
            // A request that came before the arming has woken no one.
            self.driver.doorbells.service.arm();
            is_quiet = is_quiet && self.wind_down();
            self.engine.before_sleep(true);
        }
        if !is_quiet || needs_driving(&self.engine) {
            self.driver.hand_over();
        }
    }
}
