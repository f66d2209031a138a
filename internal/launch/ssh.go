package launch

import (
	"bufio"
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/launch/agent"
	"github.com/tutti/tutti/internal/launch/hostfile"
)

// maxProxiedLogins is how many logins go through jump hosts at a time. By default, sshd begins to drop connections
// when ten have yet to authenticate.
const maxProxiedLogins = 8

var proxiedLogins = make(chan struct{}, maxProxiedLogins)

// remoteAgent returns the ssh command that leads to a host's agent. All that the remote login shell gets to parse
// is "exec sh"; everything else travels on standard input. If the way leads through a proxy, the command waits
// for a line before it starts ssh.
func remoteAgent(ctx context.Context, host hostfile.Host, timeout time.Duration) (cmd *exec.Cmd, proxied bool, err error) {
	ssh, err := exec.LookPath("ssh")
	if err != nil {
		return nil, false, fmt.Errorf("other hosts are reached through ssh, which is not installed: %w", err)
	}
	var target []string
	if host.User != "" {
		target = append(target, "-l", host.User)
	}
	if host.Port != 0 {
		target = append(target, "-p", strconv.Itoa(host.Port))
	}
	target = append(target, "--", host.Name)
	config, _ := exec.CommandContext(ctx, ssh, append([]string{"-G"}, target...)...).Output()

	// ssh stays in the terminal's foreground, where it can ask for a password. So it must ignore the signals that
	// the launcher passes on, or one to their whole group would cut the ranks off before they hear of it.
	script := `trap '' HUP INT QUIT TERM TSTP USR1 USR2; exec "$@"`
	if proxied = bytes.Contains(config, []byte("\nproxyjump ")) || bytes.Contains(config, []byte("\nproxycommand ")); proxied {
		script = strings.Replace(script, "exec", "read -r turn && exec", 1)
	}
	args := []string{"-c", script, "sh", ssh, "-T"}
	args = append(append(args, sshOptions(string(config), timeout)...), target...)
	cmd = exec.Command("/bin/sh", append(args, "exec sh")...)
	cmd.SysProcAttr = agent.DieWithParent()
	return cmd, proxied, nil
}

// takeTurn lets a proxied command start its ssh, once few enough others are logging in.
func takeTurn(ctx context.Context, to io.Writer) (done func()) {
	select {
	case proxiedLogins <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	_, _ = io.WriteString(to, "\n") // a failure shows in the next write
	return func() { <-proxiedLogins }
}

// sshOptions returns the options that a launch needs on top of the user's config, given as ssh -G prints it.
// They add time limits only where the user has set none.
func sshOptions(config string, timeout time.Duration) (options []string) {
	seconds := strconv.Itoa(int((timeout + time.Second - 1) / time.Second))
	for line := range strings.Lines(config) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), " "); {
		case name == "connecttimeout" && value == "none" && timeout > 0:
			options = append(options, "-o", "ConnectTimeout="+seconds)
		case name == "serveraliveinterval" && value == "0" && timeout > 0:
			options = append(options, "-o", "ServerAliveInterval="+seconds)
		case name == "remotecommand":
			options = append(options, "-o", "RemoteCommand=none")
		case name == "sessiontype" && value != "default":
			options = append(options, "-o", "SessionType=default")
		case (name == "stdinnull" || name == "forkafterauthentication") && value == "yes":
			options = append(options, "-o", name+"=no")
		}
	}
	return options
}

//go:embed bootstrap.sh
var bootstrapScript string

// describeSelf reads this program once, however many hosts need it.
var describeSelf = sync.OnceValues(func() (agent.File, error) {
	self, err := os.Executable()
	if err != nil {
		return agent.File{}, err
	}
	return agent.Describe(self)
})

// bootstrap talks a remote shell into becoming an agent, and sends it this program if it has none. env is the job's,
// which may say where that is to be kept.
func bootstrap(from *bufio.Reader, to io.Writer, env []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cache := ""
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, "XDG_CACHE_HOME="); ok {
			cache = value
		}
	}
	_, err = fmt.Fprintf(to, "self=%s cache=%s protocol=%d\n%s", quote(self), quote(cache), agent.Protocol, bootstrapScript)
	if err != nil {
		return err
	}
	for {
		line, err := awaitLine(from, agent.Greeting, "tutti-platform ", "tutti-send")
		if err != nil || line == agent.Greeting {
			return err
		}
		file, err := describeSelf()
		if err != nil {
			return err
		}
		if uname, ok := strings.CutPrefix(line, "tutti-platform "); !ok {
			err = copyFile(to, file.Path)
		} else if platform := platformOf(uname); platform != agent.Platform {
			err = fmt.Errorf("it is %s, so it cannot run this tutti, which is built for %s; "+
				"install the same version there, in PATH", platform, agent.Platform)
		} else {
			_, err = fmt.Fprintf(to, "%x %d\n", file.Sum[:16], file.Size)
		}
		if err != nil {
			return err
		}
	}
}

// quote makes text one word for sh.
func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// platformOf turns the output of uname -sm into Go's names.
func platformOf(uname string) string {
	return strings.NewReplacer(" ", "/", "x86_64", "amd64", "aarch64", "arm64").Replace(strings.ToLower(uname))
}

func copyFile(to io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// Hiding both types keeps the copy to plain writes, which closing the pipe interrupts.
	_, err = io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{file}, make([]byte, chunkSize))
	return err
}
