package testenv

import (
	"os"
	"os/exec"
	"testing"
)

func TestHostsAreApart(t *testing.T) {
	for name, want := range map[string]string{"shared": "host1\nmark\n", "separate": "host1\n"} {
		t.Run(name+" homes", func(t *testing.T) {
			if !(Cluster{Hosts: 2, SeparateHomes: name == "separate"}).Enter(t) {
				return
			}
			for _, path := range []string{os.Getenv("HOME") + "/mark", "/dev/shm/only-on-host0"} {
				if err := os.WriteFile(path, nil, 0o600); err != nil {
					t.Fatal(err)
				}
			}
			const look = "hostname; ls ~; ls /dev/shm"
			for _, cmd := range []*exec.Cmd{exec.Command("ssh", "host1", look), On(t, 1, "sh", "-c", look)} {
				if out, err := cmd.CombinedOutput(); err != nil || string(out) != want {
					t.Errorf("%v printed %q (%v), want %q", cmd, out, err, want)
				}
			}
		})
	}
}
