// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU among a VMM's own filters, signals and threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use kvm_bindings::{KVM_CAP_X86_USER_SPACE_MSR, Msrs, kvm_enable_cap, kvm_msr_entry};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use vm_memory::GuestAddress;
use vm_pmu::{Config, Counters, Error, Host, Syscall, Thread, VcpuPmu, VmPmu};

use crate::guest::Memory;
use crate::harness::kvm;
use crate::machine::{CYCLES, EVTSEL0, Exit, HOST, Machine, PMC0, config, spin, supported_cpuid};

/// What the C library needs to allocate and to end a thread.
const RUNTIME: [libc::c_long; 6] = [
    libc::SYS_brk,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigprocmask,
    libc::SYS_exit,
];

/// Runs `work` on a thread where `calls` and `also` meet one action, and the rest the other.
fn filtered<T: Send>(
    calls: impl Iterator<Item = Syscall>,
    also: &[libc::c_long],
    [listed, others]: [SeccompAction; 2],
    work: impl FnOnce() -> T + Send,
) -> T {
    let is = |request: u32| {
        let test =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, request.into());
        SeccompRule::new(vec![test.unwrap()]).unwrap()
    };
    let mut rules: BTreeMap<_, Vec<_>> = also.iter().map(|&number| (number, vec![])).collect();
    calls.for_each(|call| {
        rules
            .entry(call.number)
            .or_default()
            .extend(call.request.map(is))
    });
    let filter = SeccompFilter::new(rules, others, listed, TargetArch::x86_64).unwrap();
    let program = BpfProgram::try_from(filter).unwrap();
    let confined = || {
        seccompiler::apply_filter(&program).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

#[test]
fn a_vmm_may_share_the_types_between_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Host, VmPmu, VcpuPmu<std::sync::Arc<Memory>>, Error)>();
}

/// The calls that strace shows for musl's `open`, so that a glibc build checks them too.
#[test]
fn the_vmm_thread_may_open_a_file_as_musl_does() {
    let actions = [
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
    ];
    // SAFETY: The path is a C string, and the descriptor is this thread's own.
    let results = filtered(Thread::Vmm.syscalls(), &RUNTIME, actions, || unsafe {
        let fd = libc::syscall(libc::SYS_open, c"/".as_ptr(), libc::O_CLOEXEC) as libc::c_int;
        [
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC),
            libc::close(fd),
        ]
    });
    assert_eq!(results, [0, 0]);
}

kvm_tests!(
    fn the_vmm_thread_needs_only_the_published_calls() {
        let (kvm, cpuid) = (kvm(), supported_cpuid());
        let memory = Memory::from_ranges(&[(GuestAddress(0), 0x1000)]).unwrap();
        let actions = [SeccompAction::Allow, SeccompAction::KillProcess];
        filtered(Thread::Vmm.syscalls(), &RUNTIME, actions, || {
            let host = Host::probe(&kvm)?;
            let vm = kvm.create_vm().unwrap();
            let mut replay = Config::default();
            replay.replay = Some("/proc/version".into());
            let refusal = VmPmu::new(&host, &vm, &cpuid, &replay).err();
            assert!(matches!(refusal, Some(Error::Replay { .. })));
            let pmu = VmPmu::new(&host, &vm, &cpuid, &Config::default())?;
            pmu.install_msr_filter(&vm)?;
            let mut vcpu = vm.create_vcpu(0).unwrap();
            let mut pmu = pmu.create_vcpu(&vcpu, &memory)?;
            pmu.bind_thread()?;
            pmu.set_guest_debug(&mut vcpu, &Default::default())?;
            let state = pmu.save(&mut vcpu)?;
            pmu.restore(&state)?;
            pmu.reset()
        })
        .unwrap();
    }

    /// The emulated host has no SEV, so a filter gives the answer of a VM that has it.
    fn a_confidential_vm_is_refused_by_name() {
        let (host, vm, cpuid) = (&*HOST, kvm().create_vm().unwrap(), supported_cpuid());
        let query = Thread::Vmm
            .syscalls()
            .filter(|call| call.name == "KVM_MEMORY_ENCRYPT_OP");
        let actions = [
            SeccompAction::Errno(libc::EFAULT as u32),
            SeccompAction::Allow,
        ];
        let create = || VmPmu::new(host, &vm, &cpuid, &Config::default()).err();
        let refusal = filtered(query, &[], actions, create).unwrap();
        assert!(matches!(refusal, Error::Confidential));
        assert!(refusal.to_string().contains("SEV"));
    }

    fn the_ranges_merge_with_the_vmms_own() {
        const OWN: u32 = 0xc000_0102;
        let machine = Machine::new(&config(Counters::Clock));
        let mut cap = kvm_enable_cap {
            cap: KVM_CAP_X86_USER_SPACE_MSR,
            ..Default::default()
        };
        cap.args[0] = machine.pmu.msr_exit_reasons().into();
        machine.vm.enable_cap(&cap).unwrap();
        let deny = |range: std::ops::Range<u32>| MsrFilterRange {
            flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
            base: range.start,
            msr_count: range.len() as u32,
            bitmap: &[0; 0x600],
        };
        // The PMU leaves the VMM at least eight of the sixteen.
        let own = (OWN..OWN + 8).map(|index| index..index + 1);
        let ranges = Vec::from_iter(own.chain(machine.pmu.msr_ranges()).map(deny));
        machine
            .vm
            .set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
            .unwrap();

        let mut cpu = machine.cpu(0);
        cpu.wrmsr(PMC0, 7);
        cpu.start(0, code!("rdmsr"), OWN.into(), 0);
        assert_eq!(cpu.run(), Exit::Msr(OWN));
        cpu.finish();
        assert_eq!(cpu.rdmsr(PMC0), 7);
    }

    fn only_the_chosen_signal_is_used() {
        // SAFETY: the handler of the signal that the PMU takes by default is set to "terminate".
        let restore_default =
            || unsafe { libc::signal(Config::default().kick_signal, libc::SIG_DFL) };
        let mut config = config(Counters::Clock);
        config.kick_signal = libc::SIGUSR2;
        let mut cpu = Machine::new(&config).cpu(0);
        assert_eq!(restore_default(), libc::SIG_DFL);
        config.kick_signal = libc::SIGKILL;
        let refusal = VmPmu::new(
            &HOST,
            &kvm().create_vm().unwrap(),
            &supported_cpuid(),
            &config,
        );
        assert!(refusal.err().unwrap().to_string().contains("kick signal"));

        cpu.record_every(CYCLES, 100_000);
        cpu.spin_until(|cpu| cpu.records().len() > 3);
    }

    fn a_vcpu_is_plugged_in_while_another_profiles() {
        let machine = Machine::new(&config(Counters::Clock));
        let mut first = machine.cpu(0);
        first.record_every(CYCLES, 100_000);
        let plugged = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut second = machine.cpu(1);
                plugged.store(true, Ordering::Release);
                assert_eq!(second.rdmsr(EVTSEL0), 0);
                second.wrmsr(EVTSEL0, CYCLES);
                second.call(0, spin(), 1_000_000, 0);
                assert!(second.rdpmc(0, 0).unwrap() > 0);
            });
            first.spin_until(|_| plugged.load(Ordering::Acquire));
        });
        let before = first.records().len();
        first.spin_until(|cpu| cpu.records().len() > before);
    }

    fn the_vmm_may_set_misc_enable_after_creating_the_pmu() {
        let machine = Machine::new(&config(Counters::Clock));
        let mut cpu = machine.cpu(0);
        cpu.pause();
        cpu.pmu = machine
            .pmu
            .create_vcpu(&cpu.fd, cpu.memory.clone())
            .unwrap();
        cpu.pmu.bind_thread().unwrap();
        let entry = kvm_msr_entry {
            index: 0x1a0,
            data: 1 | 1 << 12,
            ..Default::default()
        };
        assert_eq!(
            cpu.fd.set_msrs(&Msrs::from_entries(&[entry]).unwrap()),
            Ok(1)
        );
        // Fast strings, performance monitoring, no BTS, and PEBS.
        assert_eq!(cpu.rdmsr(0x1a0), 1 | 1 << 7 | 1 << 11);
    }

    fn patching_cpuid_twice_changes_nothing() {
        let (machine, mut cpuid) = (Machine::new(&config(Counters::Clock)), supported_cpuid());
        machine.pmu.patch_cpuid(&mut cpuid).unwrap();
        let once = cpuid.clone();
        machine.pmu.patch_cpuid(&mut cpuid).unwrap();
        assert_eq!(cpuid.as_slice(), once.as_slice());
    }
);
