package agent

import (
	"bufio"
	"debug/elf"
	"debug/macho"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// The statuses that a shell gives for a program that it cannot run.
const (
	StatusNotExecutable = 126
	StatusNotFound      = 127
)

// Self returns the path of this program, also where there is no /proc to ask, as in a bare chroot.
func Self() (string, error) {
	if path, err := os.Executable(); err == nil {
		return path, nil
	}
	path, err := exec.LookPath(os.Args[0])
	if err != nil {
		return "", fmt.Errorf("without /proc, tutti must be started by its path: %w", err)
	}
	return filepath.Abs(path)
}

// Find looks a program up as a shell would, but where no tutti is installed, this one stands in. Its error is a Failure.
func Find(program string) (string, error) {
	path, err := exec.LookPath(program)
	if program == "tutti" && errors.Is(err, exec.ErrNotFound) {
		path, err = Self()
	}
	switch {
	case err == nil || errors.Is(err, exec.ErrDot):
		return path, nil
	case errors.Is(err, exec.ErrNotFound):
		hint := ""
		if info, err := os.Stat(program); err == nil && !info.IsDir() {
			hint = "; for the file in this folder, write ./" + program
		}
		return "", Failure{fmt.Sprintf("cannot find the program %q in PATH%s", program, hint), StatusNotFound}
	case errors.Is(err, fs.ErrNotExist):
		return "", Failure{fmt.Sprintf("cannot find the program %q", program), StatusNotFound}
	default:
		return "", Explain(program, errors.Unwrap(err))
	}
}

// Explain turns the system's refusal to execute a file into a Failure.
func Explain(path string, err error) Failure {
	reason := err.Error()
	switch platform := PlatformOf(path); {
	case errors.Is(err, fs.ErrPermission):
		reason += "; is it marked executable?"
	case errors.Is(err, syscall.ENOENT):
		reason = missingInterpreter(path)
	case platform != "" && platform != Platform:
		reason = fmt.Sprintf("it is built for %s, and this host is %s", platform, Platform)
	case errors.Is(err, syscall.ENOEXEC):
		reason = "it is not a program; a script must begin with a #! line"
	}
	return Failure{fmt.Sprintf("cannot run %q: %s", path, reason), StatusNotExecutable}
}

// missingInterpreter explains a file that exists, yet "does not exist" when it is executed.
func missingInterpreter(path string) string {
	if file, err := os.Open(path); err == nil {
		defer file.Close()
		line, _ := bufio.NewReader(file).ReadSlice('\n')
		if interpreter, ok := strings.CutPrefix(string(line), "#!"); ok {
			if strings.HasSuffix(interpreter, "\r\n") {
				return "its #! line ends in a carriage return; save it with Unix line ends"
			}
			return fmt.Sprintf("its interpreter %q is missing", strings.TrimSpace(interpreter))
		}
	}
	return "its dynamic loader is missing; link it statically (in Go: CGO_ENABLED=0 and -tags tutti_static)"
}

var (
	elfMachines = map[elf.Machine]string{
		elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64", elf.EM_PPC64: "ppc64le", elf.EM_RISCV: "riscv64",
	}
	machoCPUs = map[macho.Cpu]string{macho.CpuAmd64: "amd64", macho.CpuArm64: "arm64"}
)

// PlatformOf returns the platform that an executable is built for. It is empty for a script, and in any doubt.
func PlatformOf(path string) string {
	if file, err := elf.Open(path); err == nil {
		defer file.Close()
		if arch, ok := elfMachines[file.Machine]; ok {
			return "linux/" + arch
		}
	}
	if file, err := macho.Open(path); err == nil {
		defer file.Close()
		if arch, ok := machoCPUs[file.Cpu]; ok {
			return "darwin/" + arch
		}
	}
	return ""
}
